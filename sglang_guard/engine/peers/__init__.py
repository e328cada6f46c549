"""When a request ends, both legs hear of it, and its pages return once nobody can write them."""
