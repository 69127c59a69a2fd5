"""Each kernel that a GPU builds is held to the CPU's answer on made-up data, before a user's call runs it."""
