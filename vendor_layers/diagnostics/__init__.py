"""What was chosen and why (`explain`), and where the time goes (`profile`)."""
