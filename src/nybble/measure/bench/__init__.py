"""What `nybble bench` times, how, and against what."""
