apiVersion: v2
name: disagg
description: Context and generation workers of any layout, behind an OpenAI-compatible router
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
