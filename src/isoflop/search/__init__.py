"""What to train next. `base.Search` is the interface, and `strategies` chooses among its implementations."""
