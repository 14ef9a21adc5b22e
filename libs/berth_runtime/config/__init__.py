"""The configuration's schema, and its loading."""
