"""Webhooks: secret URLs and endpoints whose requests become signals."""
