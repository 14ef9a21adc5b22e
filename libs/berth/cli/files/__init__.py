"""Commands for the store, and transfers as people see them."""
