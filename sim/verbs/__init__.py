"""What can be done with a program or a recording, beyond running it."""
