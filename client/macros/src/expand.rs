//! The bodies that the attributes give to functions.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Error, Expr, GenericArgument, ItemFn, PathArguments, Result, ReturnType, Type, parse_quote,
};

use crate::arguments::Arguments;
use crate::template::{self, Template};

pub type Expand = fn(TokenStream, TokenStream) -> Result<TokenStream>;

pub fn cached(arguments: TokenStream, function: TokenStream) -> Result<TokenStream> {
    let arguments = Arguments::parse(arguments, &["cache", "key", "tags", "ttl", "not_found_ttl"])?;
    let (mut function, body, is_optional) = open(function, "cached")?;
    let source = arguments.required("cache", "self.cache")?;
    let key = template::parse(arguments.required("key", "\"product:{id}\"")?, &function.sig)?;
    let mut settings = settings(&arguments, &["ttl", "not_found_ttl"], "with_")?;
    match arguments.optional("tags") {
        Some(Expr::Array(list)) => {
            let tags = list.elems.iter().map(|tag| template::parse(tag, &function.sig));
            for tag in tags.collect::<Result<Vec<_>>>()?.iter().map(Template::text) {
                settings.extend(quote!(.with_tags([#tag])));
            }
        }
        Some(other) => {
            return Err(Error::new_spanned(
                other,
                "write the tags as a list, as in [\"shop:{shop}\"]",
            ));
        }
        None => {}
    }
    let read = if is_optional { quote!(get_or_load) } else { quote!(get_or_compute) };
    let [cache, name, is_ambiguous, load] = locals();
    let (key, check) = (key.text(), key.is_ambiguous().unwrap_or(quote!(false)));
    function.block = parse_quote!({
        let (#cache, #name) = (::ringkeep_client::Cache::clone(&#source) #settings, #key);
        let #is_ambiguous = #check;
        let #load = move || #body;
        if #is_ambiguous {
            return #load().await;
        }
        #cache.#read(#name, #load).await.map_err(::ringkeep_client::LoadError::merge)
    });
    Ok(function.into_token_stream())
}

pub fn locked(arguments: TokenStream, function: TokenStream) -> Result<TokenStream> {
    let arguments =
        Arguments::parse(arguments, &["client", "name", "ttl", "wait", "max_hold", "fence"])?;
    let (mut function, body, _) = open(function, "locked")?;
    let source = arguments.required("client", "self.client")?;
    let lock =
        template::parse(arguments.required("name", "\"stock:{id}\"")?, &function.sig)?.text();
    let settings = settings(&arguments, &["ttl", "wait", "max_hold"], "")?;
    let fence = match arguments.optional("fence") {
        Some(Expr::Path(name)) if name.path.get_ident().is_some() => quote!(#name),
        Some(other) => {
            return Err(Error::new_spanned(
                other,
                "give the fence a plain name, as in `fence = fence`",
            ));
        }
        None => quote!(_),
    };
    let [client, acquire] = locals();
    function.block = parse_quote!({
        let #client = ::ringkeep_client::Client::clone(&#source);
        let #acquire = #client.lock(#lock) #settings;
        #acquire.run(move |#fence: ::ringkeep_client::Fence| #body).await?
    });
    Ok(function.into_token_stream())
}

/// Names that the function's own code cannot see.
fn locals<const N: usize>() -> [Ident; N] {
    std::array::from_fn(|n| Ident::new(&format!("local{n}"), Span::mixed_site()))
}

/// A call of the method for each of these durations that is given.
fn settings(arguments: &Arguments, names: &[&str], prefix: &str) -> Result<TokenStream> {
    let mut calls = TokenStream::new();
    for name in names {
        let method = Ident::new(&format!("{prefix}{name}"), Span::call_site());
        calls.extend(arguments.duration(name)?.map(|duration| quote!(.#method(#duration))));
    }
    Ok(calls)
}

/// The function, its body as a future, and whether its value is an `Option`.
fn open(function: TokenStream, attribute: &str) -> Result<(ItemFn, TokenStream, bool)> {
    let not_async = format!("#[{attribute}] goes on an `async fn` that has a body");
    let function: ItemFn =
        syn::parse2(function).map_err(|error| Error::new(error.span(), &not_async))?;
    let (signature, block) = (&function.sig, &function.block);
    if signature.asyncness.is_none() {
        return Err(Error::new_spanned(signature.fn_token, not_async));
    }
    let result = match &signature.output {
        ReturnType::Type(_, output) => {
            outermost(output).filter(|(name, _)| name.ends_with("Result")).zip(Some(output))
        }
        ReturnType::Default => None,
    };
    let Some(((_, value), output)) = result else {
        let message = format!(
            "#[{attribute}] needs a function that returns a `Result` whose error is \
             `From<ringkeep_client::Error>`, since the cluster can fail or time out"
        );
        return Err(Error::new_spanned(signature, message));
    };
    let is_optional = value.and_then(outermost).is_some_and(|(name, _)| name == "Option");
    // Naming the output lets `?` and `return` in the body work as they did.
    let body = quote!(::ringkeep_client::macro_support::returning::<#output, _>(async move #block));
    Ok((function.clone(), body, is_optional))
}

/// A type's last name, and its first argument.
fn outermost(of: &Type) -> Option<(String, Option<&Type>)> {
    let last = match of {
        Type::Group(group) => return outermost(&group.elem),
        Type::Path(path) => path.path.segments.last()?,
        _ => return None,
    };
    let first = match &last.arguments {
        PathArguments::AngleBracketed(arguments) => arguments.args.first(),
        _ => None,
    };
    Some((
        last.ident.to_string(),
        if let Some(GenericArgument::Type(first)) = first { Some(first) } else { None },
    ))
}
