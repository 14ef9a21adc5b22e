"""The pages, by subject. Each module adds its own to `routing.routes` as it is imported."""
