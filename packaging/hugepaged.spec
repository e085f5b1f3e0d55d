# Packages the files that packaging/build-rpm has gathered. It compiles nothing, and uses no
# distribution's macros, since it is built on Debian.
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost reproducible
%global _binary_payload w6.xzdio
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global source_date_epoch_from_changelog 0

Name:    hugepaged
Version: %{package_version}
Release: 1
Summary: Daemon that gives huge pages to the memory that earns them
License: (MIT OR Apache-2.0) AND GPL-2.0-only

%description
hugepaged watches which pages a program touches, and promotes the regions that
are hot, nearly full and private. It takes huge pages back under pressure, and
hugepagectl accounts for every resident byte. It changes no host setting, and
needs MADV_COLLAPSE, which came with Linux 6.1.

As installed, the service only observes.

%install
cp -a %{gathered}/. %{buildroot}

# Whether a new service is enabled is for the host's presets to say.
%post
if [ "$1" -eq 1 ]; then
    systemctl preset hugepaged.service || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl disable --now hugepaged.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ "$1" -eq 0 ] || systemctl try-restart hugepaged.service || :
fi

%files
%dir /etc/hugepaged
%dir /etc/hugepaged/conf.d
%config(noreplace) /etc/hugepaged/config.toml
/usr/bin/*
/usr/lib/hugepaged
/usr/lib/systemd/system/hugepaged.service
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/hugepaged
%doc /usr/share/man/man?/*
