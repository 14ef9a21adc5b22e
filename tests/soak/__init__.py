"""An hour of steady load, which shows whether Berth levels off. See docs/design/chaos.md."""
