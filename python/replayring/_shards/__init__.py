"""One table spread over several servers."""
