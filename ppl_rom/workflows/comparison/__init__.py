"""`compare_roms`: scoring reduced models on data that they weren't built from."""
