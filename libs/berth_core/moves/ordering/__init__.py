"""Puts moves in an order that keeps within their budgets."""
