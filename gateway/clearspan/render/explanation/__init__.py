"""The sentences of `why` and `diff`, which the terminal and the web page both lay out."""
