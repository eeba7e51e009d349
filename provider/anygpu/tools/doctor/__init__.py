"""`anygpu doctor`: whether this machine's drivers load, give right answers, and how fast they are."""
