"""One job: what names it, which rows it gets, and its loop."""
