"""A stand-in for a payment provider and a CRM. It is not part of the shop, and reaches it only over HTTP."""
