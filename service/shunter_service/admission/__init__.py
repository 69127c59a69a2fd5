"""Which requests are taken, how long they may wait, and in what order their work is done."""
