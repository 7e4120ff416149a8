"""One description for each family of models: functions from its settings to a Spec."""
