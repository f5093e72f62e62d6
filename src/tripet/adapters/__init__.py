"""The one engine, as other simulation programs expect to see it. Each module needs its own host's package."""
