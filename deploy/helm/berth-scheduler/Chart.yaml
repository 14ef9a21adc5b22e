apiVersion: v2
name: berth-scheduler
description: Berth's scheduler, which places jobs on the clusters of its agents
version: 0.2.0
kubeVersion: ">=1.30.0-0"
