"""What views call. Every write joins the caller's transaction, and checks its arguments before it writes."""
