"""Several hosts as one: finding each other, agreeing, and keeping in step."""
