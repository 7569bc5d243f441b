"""What torch_jobs.py and test_torch.py both have to know."""

MIB = 1 << 20
DEVICE_MIB = 4096

# The settings of each seeded sequence of requests. Those with a fraction flush, and may run out of memory.
AGREEMENTS = [
    "",
    "",
    "expandable_segments:True",
    "expandable_segments:True",
    "per_process_memory_fraction:0.15",
    "per_process_memory_fraction:0.15,expandable_segments:True",
    "max_split_size_mb:32",
    "max_split_size_mb:24,max_non_split_rounding_mb:40,per_process_memory_fraction:0.15",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.15",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[2:1,8:8,16:2,>:4]",
    "large_segment_size_mb:32",
    "large_segment_size_mb:12,expandable_segments:True",
]
