"""The Vulkan back end."""
