"""What TRL's trainers need beyond the stock one."""
