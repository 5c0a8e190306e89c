"""What is written about runs: the HTML report, the model card and tables for a terminal."""
