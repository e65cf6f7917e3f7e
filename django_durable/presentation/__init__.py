"""What the features' pages, routes and commands are built from."""
