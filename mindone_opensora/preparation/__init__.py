"""From raw footage to tables of captioned clips. Host code, without MindSpore."""
