"""Shows the results of analysis to a person, in a terminal or as HTML."""
