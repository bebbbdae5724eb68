# A pipeline: each rank holds about half of the blocks.
pp_size: 2
pp_schedule: auto
