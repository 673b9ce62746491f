"""What the planner is asked, and the work that an answer takes, as frozen values."""
