"""The campaign's tenants, which are rows."""

from tools.accounts import Accounts, account

__all__ = ["Accounts", "account"]
