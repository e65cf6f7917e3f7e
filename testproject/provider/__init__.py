"""A stand-in for a payment provider. It is not part of the shop, and reaches it only over HTTP."""
