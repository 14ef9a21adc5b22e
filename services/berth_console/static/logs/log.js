// Shows the end of a log, and follows it.
