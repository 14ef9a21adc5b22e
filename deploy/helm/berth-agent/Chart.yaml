apiVersion: v2
name: berth-agent
description: The Berth agent that runs a scheduler's jobs in this cluster
version: 0.2.0
kubeVersion: ">=1.30.0-0"
