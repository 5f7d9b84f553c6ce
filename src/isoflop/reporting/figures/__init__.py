"""The figures of a report. Each is one function, from the contents to a Matplotlib figure or None."""
