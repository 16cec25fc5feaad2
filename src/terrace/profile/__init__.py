"""Where a program's time goes, and how near each kernel comes to the machine's limits."""
