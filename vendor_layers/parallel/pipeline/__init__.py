"""Pipeline parallelism: what travels between stages. The schedules are fleet's."""
