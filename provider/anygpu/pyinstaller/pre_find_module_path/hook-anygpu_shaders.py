from anygpu.pyinstaller import pre_find_module_path

__all__ = ["pre_find_module_path"]
