"""Is this run better than that one?"""
