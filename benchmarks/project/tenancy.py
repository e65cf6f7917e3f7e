"""The benchmarks' tenants, and the setting that turns them on."""

from tools.accounts import Accounts

__all__ = ["SETTING", "Accounts"]

SETTING = {"TENANCY": "tools.accounts.Accounts"}
