"""Options as the user gives them, and the settings that they resolve to."""
