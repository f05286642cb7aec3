"""Other projects' state dicts, translated to ours. Nothing here touches a file."""
