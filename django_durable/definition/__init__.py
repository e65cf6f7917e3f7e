"""What users declare: workflows, steps and schedules. Nothing here touches the database."""
