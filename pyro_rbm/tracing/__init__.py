"""Reading a Pyro model: its sites, what each depends on, and replaying it at other values."""
