"""EA-HFA: entropy attention and hierarchical feature alignment."""
