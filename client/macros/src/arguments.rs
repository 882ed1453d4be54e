//! An attribute's `name = value` list.

use std::collections::BTreeMap;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, ExprLit, Lit, MetaNameValue, Result, Token};

pub struct Arguments(BTreeMap<String, Expr>);

impl Arguments {
    pub fn parse(tokens: TokenStream, known: &[&str]) -> Result<Self> {
        let mut given = BTreeMap::new();
        for MetaNameValue { path, value, .. } in
            Punctuated::<_, Token![,]>::parse_terminated.parse2(tokens)?
        {
            let name = path.to_token_stream().to_string();
            if !known.contains(&&*name) {
                let message =
                    format!("there is no argument `{name}`; use one of {}", known.join(", "));
                return Err(Error::new_spanned(path, message));
            }
            if given.insert(name.clone(), value).is_some() {
                return Err(Error::new_spanned(path, format!("`{name}` is given twice")));
            }
        }
        Ok(Self(given))
    }

    pub fn optional(&self, name: &str) -> Option<&Expr> {
        self.0.get(name)
    }

    pub fn required(&self, name: &str, example: &str) -> Result<&Expr> {
        let missing = || {
            Error::new(
                Span::call_site(),
                format!("`{name}` is missing; add, say, `{name} = {example}`"),
            )
        };
        self.optional(name).ok_or_else(missing)
    }

    /// An expression of type `Duration`.
    pub fn duration(&self, name: &str) -> Result<Option<TokenStream>> {
        let Some(Expr::Lit(ExprLit { lit, .. })) = self.optional(name) else {
            return Ok(self.optional(name).map(ToTokens::to_token_stream));
        };
        let parsed = if let Lit::Str(text) = lit {
            humantime::parse_duration(&text.value()).ok()
        } else {
            None
        };
        let message =
            format!("`{name}` is not a duration; write it with a unit, as in \"500ms\" or \"5m\"");
        let duration = parsed.ok_or_else(|| Error::new_spanned(lit, message))?;
        let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
        Ok(Some(quote!(::core::time::Duration::new(#seconds, #nanos))))
    }
}
