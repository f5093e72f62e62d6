"""Views of a report: for the terminal, the browser and other documents."""
