"""Table input for the commands: reading, scoring forecasts, and training and applying models."""

# The path that means standard input or output. A file with this name is written "./-".
STANDARD_STREAM = "-"
