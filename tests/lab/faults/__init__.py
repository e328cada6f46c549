"""What goes wrong on purpose: in a request, in a copy or in a whole worker."""
