"""The mistakes that `check` knows, and the search for those that remove a round's gap."""
