"""Every change of stored state, each in one function. Nothing here knows of passes, or runs users' workflows."""
