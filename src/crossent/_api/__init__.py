"""The functions that `crossent` exports, and the validation of their arguments."""
